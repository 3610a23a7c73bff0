// The sizes of a matmul's tasks, by its own plan.
#include "matmul_plan.h"

// Fills in each task's multiplications, and returns how many times the tasks read the weights.
EXPORT double size_matmul_tasks(const Matmul *matmul, int64_t *sizes) {
    const Plan plan = plan_tasks(matmul);
    double panels_read = 0;
    for (int index = 0; index < count_tasks(matmul); index++) {
        const Task task = locate_task(matmul, &plan, index);
        const int64_t panels = task.end_panel - task.first_panel;
        sizes[index] = panels * PANEL * matmul->matrix->inputs * (task.rows.end - task.rows.first);
        panels_read += panels;
    }
    return panels_read / panel_count(matmul->matrix);
}
