"""Train one MLP on several MPI ranks, each with its own share of scikit-learn's digits.

    pip install ".[mpi,examples]" mpich
    mpiexec -n 2 python -m mpi4py examples/data_parallel.py --shard --epochs 5
    mpiexec -n 3 python -m mpi4py examples/data_parallel.py --shard --epochs 10 --resume

Every batch is split evenly, so any number of ranks that divides its size takes the same steps.
"""

import argparse

import numpy as np
from digits import accuracy, init_layers, load_split, loss_and_grads
from mpi4py import MPI

import optimcore as oc

BATCH_SIZE = 48


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--shard", action="store_true", help="split the state among the ranks")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--checkpoint", default="data_parallel.safetensors")
    return parser.parse_args()


def main():
    arguments, comm = parse_arguments(), MPI.COMM_WORLD
    (images, labels), test_set = load_split()
    # Each rank draws other weights, and the optimizer replaces them with rank 0's.
    layers = init_layers(np.random.default_rng(comm.rank))
    optimizer = oc.AdamW(layers, lr=2e-3, clip_norm=1.0, comm=comm, shard=arguments.shard)
    first_epoch = oc.load(arguments.checkpoint, optimizer)["epochs"] if arguments.resume else 0

    for epoch in range(first_epoch, arguments.epochs):
        order = np.random.default_rng(epoch).permutation(len(labels))
        losses = []
        for batch in order[: len(order) // BATCH_SIZE * BATCH_SIZE].reshape(-1, BATCH_SIZE):
            own = batch[comm.rank :: comm.size]
            loss, grads = loss_and_grads(layers, images[own], labels[own])
            optimizer.step(grads)
            losses.append(loss)
        # Every rank calls these two.
        oc.save(arguments.checkpoint, optimizer, extra={"epochs": epoch + 1})
        loss = comm.allreduce(np.mean(losses)) / comm.size
        if comm.rank == 0:
            print(f"epoch {epoch + 1}: loss {loss:.4f}, held-out {accuracy(layers, *test_set):.1%}")

    if comm.rank == 0:
        print(optimizer.explain())


if __name__ == "__main__":
    main()
