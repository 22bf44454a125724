"""One tower or fusion a file. The file's name, with dashes, is its `type` in a config."""
