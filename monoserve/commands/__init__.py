"""A module for each command, with a `main(arguments)` that reads its flags before it imports anything heavy."""
