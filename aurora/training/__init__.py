"""The trainer: flow matching, NorMuon and AdamW, and moving averages of the weights."""
