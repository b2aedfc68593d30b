"""One module for each command. Its `main(arguments)` parses the flags before it imports anything heavy."""
