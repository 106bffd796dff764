from batchmill_worker.executor.process import main

main()
