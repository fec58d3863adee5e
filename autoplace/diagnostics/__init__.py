"""What streaming and the runtime both tell the user: warnings at the user's line, and traces of copies."""
