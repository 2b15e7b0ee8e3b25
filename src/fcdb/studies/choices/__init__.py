"""Multiple choice: any number of answers on one stem."""
