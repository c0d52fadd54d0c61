"""What stages are built of. Each module beside this folder is a stage."""
