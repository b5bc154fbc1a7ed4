import time
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulebook.core.units import GIB
from joulebook.managers.slurm.fix.body import Body, Shape


def body_of(text, folder="/nowhere", nodes=1):
    return Body(f"#!/bin/bash\n{text}\n", f"{folder}/job.sh", Shape(nodes, 4, 64))


@pytest.mark.parametrize(
    ("text", "cpus"),
    [
        ("mpirun -np 8 ./a", 8),
        ("time /opt/mpi/bin/mpiexec.hydra -genv A 1 -n 8 ./a -n 99", 8),
        ("mpirun --mca btl self,tcp \\\n  -np 4 --map-by slot:PE=3 ./a", 12),
        ("mpirun -x OMP_NUM_THREADS=2 -np 8 ./a", 16),
        ("srun -n2 -c 6 ./a", 12),
        ("srun --cpus-per-task=6 ./a", 24),
        ("srun --export=ALL,OMP_NUM_THREADS=3 ./a", 12),
        ("export OMP_NUM_THREADS=16\n./a", 16),
        ("export OMP_NUM_THREADS=4\nsrun ./a", 16),
        ("OMP_NUM_THREADS=16 ./a\nOMP_NUM_THREADS=1 mpirun -np 8 ./b", 16),
        ("setenv MKL_NUM_THREADS 6\n./a", 6),
        ("ls | xargs -n1 -P12 gzip", 12),
        ("parallel --jobs 4 'tool --threads 3 {}' ::: a b", 12),
        ("make -j 10", 10),
        ("torchrun --nproc_per_node=4 train.py --num-workers 3", 12),
        ("STAR --runThreadN 20", 20),
        ("bwa mem -t 8 ref | samtools sort -@4", 12),
        ("mpirun -np 4 ./a &\nmpirun -np 6 ./b &\nwait", 10),
        ("for x in a b c; do\n  tool --threads=4 $x &\ndone", 12),
        ("for x in {1..5}; do ( cd $x; tool --threads=4 ) & done", 20),
        ("for t in 1 2 16; do OMP_NUM_THREADS=$t ./a; done", 16),
        ('N=6\nM="$N"\nmpirun -np ${M} ./a', 6),
        ("N=3\nmpirun -np $((N * 2)) ./a", 6),
        ('MPI="mpirun -np 7"\n$MPI ./a', 7),
        ("out=$(mpirun -np 5 ./a)", 5),
        ('bash -c "cd x && mpirun -np 5 ./a"', 5),
        ("g16 <<END\nit's a title\n%nprocshared=12\nEND", 12),
        ("tool --threads $((SLURM_CPUS_PER_TASK - 2))", 12),
        ("tool --threads $1", inf),
        ("N=${N:-4}\ntool --threads $N", inf),
        ("N=$(cat count)\nmpirun -np $N ./a", inf),
        ("mpirun -np $SLURM_CPUS_ON_NODE ./a", inf),
        ("mpirun $OPTIONS ./a", inf),
        ("mpirun -np 2 ./a : -np 6 ./b", inf),
        ("for x in *.in; do tool --threads 2 $x & done", inf),
        ("export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-8}\n./a", 0),
        ("make -j$(nproc)", 0),
        ("# mpirun -np 8 ./a\n./a  # OMP_NUM_THREADS=8", 0),
        ("echo 'try mpirun -np 8'; mkdir -p 12; tool -t 500", 0),
    ],
)
def test_the_cpus_that_a_script_fixes(text, cpus):
    assert body_of(text).floors["cpus"].amount == cpus


@pytest.mark.parametrize(
    ("text", "tasks"),
    [
        ("mpirun -np 3 ./a", 3),
        ("srun --exact -N1 -n 2 ./a", 2),
        ("mpirun ./a", inf),
        ("srun --exact ./a -n 2", inf),
        ("srun --some-plugin ./a -n 2", inf),
        ("mpirun -np $SLURM_NTASKS ./a", inf),
        ("mpirun --hostfile hosts -np 2 ./a", inf),
        ("N=$SLURM_NTASKS\n./split --parts $N", inf),
        ('echo "ranks $SLURM_NTASKS" > input', inf),
        ("source ./setup.sh", inf),
        ("bash run", inf),
        ("ls | xargs -n1 ./one.sh", inf),
        ("$LAUNCH ./a", inf),
        ('export ASE_COMMAND="mpirun vasp"\npython relax.py', inf),
        ("source ~/.bashrc\n. venv/bin/activate\nmodule load openmpi\nwhich mpirun\npython a.py", 0),
        ("echo $SLURM_NTASKS\nexport OMP_NUM_THREADS=$SLURM_NTASKS\n./a", 0),
    ],
)
def test_the_tasks_that_it_needs(text, tasks):
    assert body_of(text).floors["tasks"].amount == tasks


@pytest.mark.parametrize(
    ("text", "resource", "amount"),
    [
        ("srun --mem=8G ./a", "memory", 8 * GIB),
        ("srun -n2 -c2 --mem-per-cpu=1G ./a", "memory", 4 * GIB),
        ("srun --mem-per-cpu=1G ./a", "memory", inf),
        ("HEAP=16\njava -Xmx${HEAP}g -jar a.jar", "memory", 20 * GIB),
        ("sort -S 8G big", "memory", 10 * GIB),
        ("spades.py --memory 250", "memory", inf),
        ("java -Xmx$((SLURM_MEM_PER_NODE - 2048))m", "memory", inf),
        ("java -Xmx${SLURM_MEM_PER_NODE}m; python -m tool", "memory", 0),
        ("export CUDA_VISIBLE_DEVICES=0,2", "gpus", 3),
        ("torchrun --nproc-per-node 2 a.py", "gpus", 2),
        ("srun --gres=gpu:2 ./a", "gpus", inf),
        ("timeout -k 30 23h ./a", "time", 23 * 3600),
        ("srun -t 90 ./a", "time", 5400),
        ("gmx mdrun -maxh 1.5", "time", 5400),
    ],
)
def test_the_other_numbers_that_it_fixes(text, resource, amount):
    assert body_of(text).floors[resource].amount == amount


def test_each_node_needs_what_the_first_one_runs_alone():
    assert body_of("make -j 8\nsrun ./a", nodes=2).floors["cpus"].amount == 16


def test_the_numbers_of_a_called_script_count_and_are_named(tmp_path):
    (tmp_path / "solver").write_text("#!/bin/sh\n./solver\nmpirun -np 12 ./a\n")
    floors = body_of("./solver", tmp_path).floors
    assert (floors["tasks"].amount, floors["cpus"]) == (inf, (12, f"{tmp_path}/solver, line 3 has `mpirun -np 12`"))


def test_a_program_that_names_a_launcher_may_start_ranks(tmp_path):
    (tmp_path / "drive.py").write_text('import subprocess\nsubprocess.run(["mpirun", "-np", "6", "./a"])\n')
    floors = body_of("python drive.py", tmp_path).floors
    assert (floors["tasks"].amount, floors["cpus"].amount) == (inf, 6)


PIECES = "srun mpirun -n -np -c -N -t --mem= --time= -Xmx 0 8 ² $N N= ${ } $(( $( ) ` ' \" \\ & | ; for in done timeout"


@given(st.lists(st.sampled_from([*PIECES.split(), " ", " ", "\n"]), max_size=30))
def test_any_text_gives_floors_that_can_be_compared(pieces):
    for text in ("".join(pieces), " ".join(pieces)):
        assert all(floor.amount >= 0 for floor in body_of(text).floors.values())


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["$(", "${", '"\\', "a=$a$a ", "-P 2 ", "x &\n", "timeout "])
def test_a_long_text_is_read_in_good_time(piece):
    began_s = time.process_time()
    body_of("a=$b$b\nb=$a$a\n" + piece * 20_000)
    assert time.process_time() - began_s < 10
