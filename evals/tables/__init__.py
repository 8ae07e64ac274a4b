"""Tables of runs and published results, for a paper, a spreadsheet or a model card."""
