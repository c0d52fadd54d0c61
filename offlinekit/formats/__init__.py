"""One module or package per format; `table` lists them."""
