"""Fast ways to exact sums and outputs on a CPU. Each is used only where it is proved to change no bit."""
