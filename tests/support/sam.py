"""What the tests of both generations of SAM compare with."""


def pytorch_loss(true_masks, output):
    """The paper's: focal and dice at 20 to 1 on the best mask, and the scores' squared error."""
    import torch

    logits, true = output.pred_masks.flatten(3), torch.tensor(true_masks).flatten(2)[:, :, None]
    p = logits.sigmoid()
    right = torch.where(true == 1, p, 1 - p)
    log_right = torch.nn.functional.logsigmoid(logits * (2 * true - 1))
    focal = -(torch.where(true == 1, 0.25, 0.75) * (1 - right) ** 2 * log_right).mean(-1)
    dice = 1 - (2 * (p * true).sum(-1) + 1) / (p.sum(-1) + true.sum(-1) + 1)
    iou = ((logits > 0) & (true == 1)).sum(-1) / ((logits > 0) | (true == 1)).sum(-1)
    return (20 * focal + dice).min(-1).values.mean() + (output.iou_scores - iou).square().mean()


def assert_same_masks(found, expected):
    assert found.shape == expected.shape
    least = ((found & expected).sum((-1, -2)) / (found | expected).sum((-1, -2))).min()
    print(f"least IoU {least:.5f}")
    assert least >= 0.999


def assert_a_mask_alone_keeps_the_spoon(predictor):
    """For a predictor on scikit-image's photograph of coffee."""

    def best(**prompt):
        masks, scores, _ = predictor.predict(**prompt)
        return masks[scores.argmax()]

    spoon = best(box=(320, 65, 425, 330))
    found = best(mask=spoon)
    assert (found & spoon).sum() / (found | spoon).sum() > 0.85
