"""What is measured on each map: a method, followed by statistics."""
