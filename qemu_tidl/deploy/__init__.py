"""Write the files that a device needs, and run them."""
