"""The public solvers and operators: an algorithm and checked arguments, handed to execution."""
