"""Small networks with which someone who has a TIDL 1.x board can settle the rules that are not proven."""
