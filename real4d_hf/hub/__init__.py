"""Upload to and download from the Hugging Face Hub."""
