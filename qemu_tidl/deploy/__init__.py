"""Write the files that a device needs."""
