"""Claims on devices, and the queue for them: locked files in a directory that the machine's jobs share."""
