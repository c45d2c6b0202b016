"""One guard from its declaration to its result: the case, the mode, the candidate and the pin."""
