"""Input on Spark: files become a `SparkTable`, which with its layout is a `Source` of rows for the parser."""
