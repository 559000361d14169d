"""Which four measurements tell malignant from benign tumours best, and which do nearly as well?

The data is Wolberg, Street and Mangasarian's Wisconsin set, as scikit-learn ships it.
"""

from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from kernelwright.apps.best_subset import BestSubsetClassifier


def main(device=None):
    data = load_breast_cancer()
    x, rest, y, rest_y = train_test_split(data.data, data.target, test_size=0.4, random_state=0)
    scaler = StandardScaler().fit(x)
    x, rest = scaler.transform(x), scaler.transform(rest)
    choosing, test, choosing_y, test_y = train_test_split(
        rest, rest_y, test_size=0.5, random_state=0
    )

    best = BestSubsetClassifier(k=4, rashomon=0.1, device=device).fit(x, y)
    print(f"Certified in {best.n_nodes_:,} nodes, with a gap of {best.gap_:.1g}.")
    print(
        f"{len(best.rashomon_)} of the 27,405 models of four features are within 10% of the best."
    )

    importance = best.rashomon_.importance(x, y)
    for at in importance.share.argsort()[::-1][:6]:
        share, least, _, most = (each[at] for each in importance)
        print(f"{data.feature_names[at]:>22}: in {share:4.0%}, worth {least:.3f} to {most:.3f}")

    chosen = best.rashomon_.select(choosing, choosing_y, "roc_auc")
    for name, model in (("By objective", best), ("By AUC on other rows", chosen)):
        area = roc_auc_score(test_y, model.decision_function(test))
        print(f"{name}: {', '.join(data.feature_names[model.support_])}; test AUC {area:.3f}")
    return best, chosen


if __name__ == "__main__":
    main()
