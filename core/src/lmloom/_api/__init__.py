"""What users call: build, check, train and load, and the model and the run folder of those."""
