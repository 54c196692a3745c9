"""What plugins implement, and the records that pass between them and the core."""
