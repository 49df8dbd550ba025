"""The built-in components that suit any job. They import only Segue's public interface."""
