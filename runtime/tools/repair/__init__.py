"""Works out what a call means when it does not quite fit the tool. Nothing here reads a file."""
