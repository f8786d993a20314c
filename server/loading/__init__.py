"""From settings to engines that are ready to run."""
