"""Sources whose episodes lie end to end, with only flags to tell them apart."""
