"""Which layer loses the accuracy, and which operator the time. Nothing here has a say in a verdict."""
