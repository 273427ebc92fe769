"""Windows' own calls. The modules of `host/` turn to these, which can be imported on no other system."""
