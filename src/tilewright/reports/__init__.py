"""What is said and drawn about a program and its schedule."""
