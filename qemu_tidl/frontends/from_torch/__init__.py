"""From a torch model to a prepared one."""
