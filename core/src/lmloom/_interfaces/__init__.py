"""What plugins implement, the `Spec` that holds their parts, and the records that they share."""
