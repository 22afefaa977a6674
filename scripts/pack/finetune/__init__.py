"""The finetune program, and its launcher. There is no Python interface."""
