"""`autoplace run`. Its patches are process-wide, so nothing else imports this package."""
