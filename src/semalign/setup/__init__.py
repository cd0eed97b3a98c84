"""From a command's settings to a resolved config, and from that config to a backbone and a method."""
