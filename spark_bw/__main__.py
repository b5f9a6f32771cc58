from spark_bw.cli.main import main

main()
