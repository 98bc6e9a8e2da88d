"""What writing Python code takes in either framework."""
