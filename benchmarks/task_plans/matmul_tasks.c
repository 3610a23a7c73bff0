// The sizes of a matmul's tasks, by its own plan.
#include "matmul_plan.h"

// Fills in each task's multiplications, and returns how many times the tasks read the weights.
EXPORT double size_matmul_tasks(const Matmul *matmul, int64_t *sizes) {
    const Plan plan = plan_tasks(matmul);
    const Matrix *matrix = matmul->matrix;
    double read = 0;
    for (int index = 0; index < count_tasks(matmul); index++) {
        const Task task = locate_task(matmul, &plan, index);
        const int64_t panels = task.end_panel - task.first_panel;
        const int depth =
            slice_start(matrix, task.end_slice) - slice_start(matrix, task.first_slice);
        sizes[index] = panels * PANEL * depth * (task.rows.end - task.rows.first);
        read += panels * depth;
    }
    return read / panel_count(matrix) / matrix->inputs;
}
