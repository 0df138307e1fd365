"""HTTP requests, and the directory under /auto that each conversation leaves."""
