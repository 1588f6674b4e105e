"""The steps of a round, from upload to verified model. The simulator uses them too."""
