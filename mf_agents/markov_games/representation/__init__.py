"""Learning a decoder from one step's transitions. `search` chooses among what the methods propose."""
