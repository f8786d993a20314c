"""`llamita bench`: speed and peak memory in process, over lengths, batch sizes, backends and weight formats."""
