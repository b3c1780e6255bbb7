"""Evolving blueprints: the classifier that learns a task best within a budget of FLOPs."""

from opwright.search.genes import Gene
from opwright.search.genomes import Genome, crossed, mutant, random_genome
from opwright.search.running import Result, run
from opwright.search.tasks import Task
from opwright.search.trials import Score, Trial, score, trained

__all__ = [
    "Gene",
    "Genome",
    "Result",
    "Score",
    "Task",
    "Trial",
    "crossed",
    "mutant",
    "random_genome",
    "run",
    "score",
    "trained",
]
