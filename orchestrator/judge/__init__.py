"""From a run's figures to its verdict. It reads no file and no clock."""
