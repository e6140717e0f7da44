"""What each kind of step does with a surrogate."""
