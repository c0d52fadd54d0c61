"""The public functions: they join the formats to the stages and the analyses."""
