"""Published detection methods, offered as opt-in rules."""
