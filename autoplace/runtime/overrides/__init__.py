"""The methods of an attached model that autoplace replaces."""
