from .ctc import ctc_loss as ctc_loss
from .ctc import ctc_loss_with_forward_probs as ctc_loss_with_forward_probs
from .divergences import convex_kl_divergence as convex_kl_divergence
from .divergences import generalized_kl_divergence as generalized_kl_divergence
from .divergences import kl_divergence as kl_divergence
from .divergences import kl_divergence_with_log_targets as kl_divergence_with_log_targets
from .fenchel_young import make_fenchel_young_loss as make_fenchel_young_loss
from .gradients import value_and_grad as value_and_grad
from .margins import hinge_loss as hinge_loss
from .margins import multiclass_hinge_loss as multiclass_hinge_loss
from .margins import multiclass_perceptron_loss as multiclass_perceptron_loss
from .margins import multiclass_sparsemax_loss as multiclass_sparsemax_loss
from .margins import perceptron_loss as perceptron_loss
from .margins import sparsemax_loss as sparsemax_loss
from .ranking import ranking_softmax_loss as ranking_softmax_loss
from .regression import cosine_distance as cosine_distance
from .regression import cosine_similarity as cosine_similarity
from .regression import huber_loss as huber_loss
from .regression import l2_loss as l2_loss
from .regression import log_cosh as log_cosh
from .regression import squared_error as squared_error
from .segmentation import binary_dice_loss as binary_dice_loss
from .segmentation import dice_loss as dice_loss
from .segmentation import multiclass_generalized_dice_loss as multiclass_generalized_dice_loss
from .self_supervised import ntxent as ntxent
from .self_supervised import triplet_margin_loss as triplet_margin_loss
from .sigmoid import sigmoid_binary_cross_entropy as sigmoid_binary_cross_entropy
from .sigmoid import sigmoid_focal_loss as sigmoid_focal_loss
from .smoothing import smooth_labels as smooth_labels
from .softmax import poly_loss_cross_entropy as poly_loss_cross_entropy
from .softmax import safe_softmax_cross_entropy as safe_softmax_cross_entropy
from .softmax import softmax_cross_entropy as softmax_cross_entropy
from .softmax import (
    softmax_cross_entropy_with_integer_labels as softmax_cross_entropy_with_integer_labels,
)
