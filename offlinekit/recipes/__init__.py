"""Read and run recipes: chains of stages with no files in between."""
