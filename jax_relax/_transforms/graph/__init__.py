"""A traced function as one dataflow graph, and what can be read off that graph."""
