"""`spark-bw train` for spark-submit. It takes the same arguments."""

from spark_bw.cli.main import main

if __name__ == "__main__":
    main("train")
