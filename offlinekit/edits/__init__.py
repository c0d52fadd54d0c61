"""What is done to the values of fields, as objects that can do it again and undo it."""
